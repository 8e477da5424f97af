from sparkrec.cli.main import run

run()
