"""Serve `Recommender` over HTTP on localhost: python -m examples.endpoint MODEL

This example is not for production: it has no authentication, and lists are personal data.

    curl 'localhost:8000/recommend?user=12347&top=5'
    curl 'localhost:8000/recommend?item=22423&item=22697'
    curl 'localhost:8000/similar?item=22423'
"""

import os
import sys

import pandas as pd
from flask import Flask, Response, jsonify, request

from sparkrec import Recommender
from sparkrec.errors import InputError


def create_app(model_directory: str | os.PathLike[str]) -> Flask:
    app, model = Flask(__name__), Recommender.load(model_directory)
    app.config["TRUSTED_HOSTS"] = ["localhost", "127.0.0.1"]

    def to_json_response(rows: pd.DataFrame) -> Response:
        return Response(rows.to_json(orient="records"), mimetype="application/json")

    @app.get("/recommend")
    def get_recommendations() -> Response:
        user, basket = request.args.get("user"), request.args.getlist("item")
        top = request.args.get("top", 10, type=int)
        return to_json_response(model.recommend(user, basket, top, reasons=True))

    @app.get("/similar")
    def get_similar_items() -> Response:
        top = request.args.get("top", 10, type=int)
        return to_json_response(model.similar(request.args["item"], top))

    @app.errorhandler(InputError)
    def handle_input_error(error: InputError) -> tuple[Response, int]:
        return jsonify(error=str(error)), 400

    return app


if __name__ == "__main__":
    create_app(sys.argv[1]).run("127.0.0.1", 8000)
