"""A synthetic shop in which each purchase mostly leads to the next product."""

import numpy as np
import pandas as pd

PRODUCTS = 60
QUICK = {
    "model.embedding_dim": 16,
    "model.layers": 1,
    "model.dropout": 0.0,
    "train.epochs": 3,
    "train.threads": 1,
    "sharding.type": "none",
}


def purchases(day=0, customers=120, step=1):
    random = np.random.default_rng(day)
    steps = np.where(
        random.random((customers, 8)) < 0.8, step, random.integers(PRODUCTS, size=(customers, 8))
    )
    seconds = np.sort(random.integers(86_400, size=steps.shape)) + 86_400 * day
    products = (random.integers(PRODUCTS, size=(customers, 1)) + steps.cumsum(1)) % PRODUCTS
    return pd.DataFrame(
        {
            "customer_id": np.arange(customers).repeat(8) + day * customers // 2,
            "product_id": [f"p{one}" for one in products.ravel()],
            "bought_at": pd.Timestamp("2024-03-13") + pd.to_timedelta(seconds.ravel(), "s"),
        }
    ).sort_values("bought_at")
