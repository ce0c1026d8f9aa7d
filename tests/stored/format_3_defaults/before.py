"""The configs of the runs in this folder. Never edit it."""

import afl_sim as afl

SETTINGS = {
    "delay_adaptive": {"algorithm.name": "delay_adaptive", "schedule.buffer_size": None},
    "oort": {"schedule.policy": "oort"},
    "ignored_id": {"data.ignore_columns": "patient_id"},
    "stores": {"data.path": "stores.csv"},
    "unnamed_site": {"data.path": "sites.csv"},
    "new_class": {"data.path": "classes.csv"},
    "hidden_sheet": {"data.path": "visits.xlsx"},
    "copies": {"data.path": "photos", "data.partition": "iid"},
    "drawn_module": {"seed": 1},
    "kept_head": {
        "data.path": "photos",
        "data.partition": "iid",
        "model.name": "transformers",
        "model.pretrained": "./vit",
        "model.trainable": ["classifier"],
    },
}


def make(name):
    config = afl.load_config("drawn.py") if name == "drawn_module" else afl.Config()
    config.data.path, config.schedule.buffer_size, config.stop.rounds = "visits.csv", 3, 8
    config.num_clients, config.client.batch_size, config.plots = 4, 4, False
    for path, value in SETTINGS[name].items():
        section, _, field = path.rpartition(".")
        setattr(getattr(config, section) if section else config, field, value)
    return config
