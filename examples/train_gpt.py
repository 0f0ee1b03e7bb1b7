"""Trains one small GPT three times, with nn.Linear, lt.Linear and lt.MLP, and compares the runs.

`--fp8` adds a fourth run, with FP8 in every block. All start from the same weights and see the
same batches.
"""

from functools import partial

from comparison import compare, parse_arguments
from gpt import GPT, OURS, STOCK, Layers, float8_layers

import torch_ltmatmul as lt

if __name__ == "__main__":
    args, text = parse_arguments(__doc__)
    runs = {"nn.Linear": STOCK, "lt.Linear": Layers(lt.Linear), "lt.Linear + lt.MLP": OURS}
    if args.fp8:
        runs[f"FP8, {args.fp8} scaling"] = float8_layers(args.fp8)
    gpt = partial(GPT, args.width, args.depth, args.context)
    compare({name: partial(gpt, layers) for name, layers in runs.items()}, text, args)
