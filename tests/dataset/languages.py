"""Product titles in several scripts, each made of one noun and some modifiers."""

import numpy as np
import pandas as pd

# The word separator, the nouns and the modifiers.
LANGUAGES = {
    "english": (
        " ",
        "teapot tent book shoes chair umbrella",
        "red blue large small new cheap pretty strong light soft round classic",
    ),
    "french": (
        " ",
        "théière vélo poêle écharpe canapé télévision",
        "doré léger élégant carré rayé usé épais étroit foncé pâle rétro décoré",
    ),
    "hindi": (
        " ",
        "केतली तंबू किताब जूते कुर्सी छाता",
        "लाल नीला बड़ा छोटा नया सस्ता सुंदर मजबूत हल्का मुलायम गोल पुराना",
    ),
    "tamil": (
        " ",
        "கோப்பை கூடாரம் புத்தகம் காலணி நாற்காலி குடை",
        "சிவப்பு நீலம் பெரிய சிறிய புதிய மலிவான அழகான வலுவான லேசான மென்மையான வட்ட பழைய",
    ),
    "thai": (
        "",
        "กาน้ำชา เต็นท์ หนังสือ รองเท้า เก้าอี้ กระเป๋า",
        "สีแดง สีฟ้า ใหญ่ เล็ก ใหม่ ราคาถูก สวย แข็งแรง เบา นุ่ม กลม คลาสสิก",
    ),
    "chinese": (
        "",
        "茶壶 帐篷 笔记本 运动鞋 椅子 雨伞",
        "红色 蓝色 大号 小型 新款 便宜 漂亮 结实 轻便 柔软 圆形 经典",
    ),
}


def generate_products(language, product_count, modifier_count):
    """Return a DataFrame of `noun` and `title`, with the words of each title shuffled."""
    separator, nouns, modifiers = LANGUAGES[language]
    rng, rows = np.random.default_rng(0), []
    for noun in rng.choice(nouns.split(), product_count).tolist():
        words = [noun, *rng.choice(modifiers.split(), modifier_count, replace=False)]
        rows.append((noun, separator.join(rng.permutation(words))))
    return pd.DataFrame(rows, columns=["noun", "title"])
