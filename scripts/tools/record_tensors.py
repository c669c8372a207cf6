"""Write tests/goldens/tensors.json: the tensors that transformers gives each published config.

    python scripts/tools/record_tensors.py FOLDER     # a subfolder with config.json for each model

It needs torch and transformers 5.17. Models are built on the meta device, so they take no memory.
Tensors are grouped by the layers that have them, and each tower is represented by its first.
"""

import json
import re
import sys
from collections import defaultdict
from pathlib import Path

import torch
import transformers

RECORD = Path(__file__).resolve().parents[2] / "tests" / "goldens" / "tensors.json"
TOWER = re.compile(r"model\.(?!language_model|layers|norm|embed_tokens)\w+")


def tensors_of(folder: Path) -> dict[str, dict[str, str]]:
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    with torch.device("meta"):
        model = getattr(transformers, config.architectures[0])(config)
    layers, towers = defaultdict(list), set()
    for name, tensor in model.state_dict().items():
        shape = " ".join(map(str, tensor.shape))
        if tower := TOWER.match(name):
            if tower[0] not in towers:
                layers[name, shape] = []
            towers.add(tower[0])
        else:
            layers[re.sub(r"(?<=layers\.)\d+", "*", name), shape] += re.findall(r"s\.(\d+)", name)
    grouped = defaultdict(dict)
    for (name, shape), own in layers.items():
        grouped[" ".join(own)][name] = shape
    return grouped


if __name__ == "__main__":
    folders = sorted(Path(sys.argv[1]).iterdir())
    record = {f.name: tensors_of(f) for f in folders}
    RECORD.write_text(json.dumps(record, indent=0) + "\n")
