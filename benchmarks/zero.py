"""Make a Universal checkpoint of 8 GB from 8 ranks, beside DeepSpeed's own converter.

    python benchmarks/zero.py [--gigabytes 8] [--ranks 8] [--stage 2]

The folder has ZeRO's layout for AdamW in bfloat16, with made-up values, since so many real ranks
would need several times its size in memory. polyopt may allocate 2 GB, and DeepSpeed's converter
has no limit. Both times end when the files are on the disk, and the two results must be equal bit
for bit. This needs Linux, DeepSpeed, and about three times the size in TMPDIR.
"""

import argparse
import itertools
import math
import os
import sys
import tempfile
from pathlib import Path

import torch
from streaming import capped, copying, measured

from polyopt.conversion.load import open_run
from polyopt.formats.blocks import same_values

# The tensors of a Llama's layer. Each can be cut evenly for up to 1024 ranks.
LAYER = {"q": (2048, 2048), "k": (256, 2048), "v": (256, 2048), "o": (2048, 2048), "norm": (2048,)}
LAYER |= {"gate": (5632, 2048), "up": (5632, 2048), "down": (2048, 5632)}
BYTES_AN_ELEMENT = {1: 14, 2: 14, 3: 12}  # Stage 3 does not save the bfloat16 weights.
TAG = "global_step1"


def partition(
    weights: dict[str, torch.Tensor], rank: int, ranks: int, stage: int
) -> tuple[torch.Tensor, dict[str, object]]:
    """Return a rank's master weights, and where stages 1 and 2 have each parameter in them."""
    from deepspeed.utils.tensor_fragment import fragment_address

    if stage == 3:
        return torch.cat([x.view(ranks, -1)[rank] for x in weights.values()]).float(), {}
    length = sum(x.numel() for x in weights.values()) // ranks
    start, pieces, places = -rank * length, [], {}
    for name, x in weights.items():
        pieces.append(x.view(-1)[max(-start, 0) : max(length - start, 0)])
        if count := pieces[-1].numel():
            places[name] = fragment_address(numel=count, start=max(start, 0))
        start += x.numel()
    return torch.cat(pieces).float(), places


def write_folder(folder: Path, gigabytes: float, ranks: int, stage: int) -> None:
    import deepspeed

    weights, left = {}, gigabytes * 1e9 / BYTES_AN_ELEMENT[stage]
    for number, (name, shape) in enumerate(itertools.cycle(LAYER.items())):
        weights[f"{number // len(LAYER)}.{name}"] = torch.rand(shape).bfloat16()
        if (left := left - math.prod(shape)) <= 0:
            break
    config = {"zero_optimization": {"stage": stage}, "gradient_clipping": 1.0}
    common = {"ds_config": config, "ds_version": deepspeed.__version__}
    model = common | {"module": weights, "param_shapes": [{k: x.shape for k, x in weights.items()}]}
    model |= {"global_steps": 1, "skipped_steps": 0, "dp_world_size": ranks, "mp_world_size": 1}
    model |= {"frozen_param_shapes": {}, "universal_checkpoint_info": {}, "buffer_names": []}
    (folder / TAG).mkdir(parents=True)
    (folder / "latest").write_text(TAG)
    if stage == 3:
        model["module"] = {name: torch.empty(0, dtype=x.dtype) for name, x in weights.items()}
    for prefix in [f"zero_pp_rank_{x}_" for x in range(ranks)] if stage == 3 else [""]:
        torch.save(model, folder / TAG / f"{prefix}mp_rank_00_model_states.pt")
    for rank in range(ranks):
        master, places = partition(weights, rank, ranks, stage)
        inner = torch.optim.AdamW([master]).state_dict()
        inner["state"][0] = {
            "step": torch.tensor(1.0),
            "exp_avg": master / 3,
            "exp_avg_sq": master / 7,
        }
        if stage == 3:
            own = {
                "optimizer_state_dict": inner,
                "fp32_flat_groups": [master],
                "partition_count": ranks,
            }
        else:
            own = {"base_optimizer_state": inner, "single_partition_of_fp32_groups": [master]}
            own |= {
                "partition_count": [ranks],
                "param_slice_mappings": [places],
                "group_paddings": [0],
            }
        path = folder / TAG / f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"
        torch.save(common | {"optimizer_state_dict": own | {"zero_stage": stage}}, path)


def check_equal(ours: Path, theirs: Path) -> None:
    one, other = (open_run([each], {}) for each in (ours, theirs))
    assert one.state.keys() == other.state.keys()
    for name, state in one.state.items():
        assert same_values(state.master, other.state[name].master), name
        assert all(same_values(x, other.state[name].arrays[k]) for k, x in state.arrays.items()), (
            name
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--gigabytes", type=float, default=8)
    parser.add_argument("--ranks", type=int, choices=[2**x for x in range(11)], default=8)
    parser.add_argument("--stage", type=int, choices=BYTES_AN_ELEMENT, default=2)
    options = parser.parse_args()
    os.environ.update(DS_ACCELERATOR="cpu")
    with tempfile.TemporaryDirectory() as name:
        source, ours, theirs = (Path(name, each) for each in ("run", "ours", "theirs"))
        write_folder(source, options.gigabytes, options.ranks, options.stage)
        size = sum(each.stat().st_size for each in (source / TAG).iterdir()) / 1e9
        copy = copying(source, Path(name, "copy"))
        converter = [sys.executable, "-W", "ignore", "-m", "deepspeed.checkpoint.ds_to_universal"]
        found = {
            "ds_to_universal": measured(
                [*converter, "--input_folder", source / TAG, "--output_folder", theirs / TAG]
            ),
            "polyopt": capped(source, "--to", "deepspeed", "-o", ours),
        }
        check_equal(ours, theirs)
    print(f"{size:.1f} GB from {options.ranks} ranks, at stage {options.stage}\n")
    print("| | s | Times DeepSpeed's | Times a copy's | Peak resident, GB |\n|---|" + "---:|" * 4)
    for tool, (seconds, peak) in found.items():
        ratio = seconds / found["ds_to_universal"][0]
        print(f"| {tool} | {seconds:.1f} | {ratio:.2f} | {seconds / copy:.1f} | {peak:.2f} |")


if __name__ == "__main__":
    main()
