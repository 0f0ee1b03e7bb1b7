"""Trains one small Llama twice, stock and after lt.convert, and compares time and memory.

`--fp8` adds a third run, with FP8 in every block. All start from the same weights and see the
same batches.
"""

from collections.abc import Callable
from functools import partial

from comparison import compare, parse_arguments
from llama import Llama
from torch import nn

import torch_ltmatmul as lt

if __name__ == "__main__":
    args, text = parse_arguments(__doc__)
    stock = partial(Llama, args.width, args.depth, args.context)
    models: dict[str, Callable[[], nn.Module]] = {
        "stock": stock,
        "lt.convert": lambda: lt.convert(stock()),
    }
    if args.fp8:
        # Without a filter, layers this small would stay in 16 bits, in which they are faster.
        convert = partial(lt.convert, fp8=args.fp8, filter=lambda _, name: name != "head")
        models[f"FP8, {args.fp8} scaling"] = lambda: convert(stock())
    print(lt.report(models["lt.convert"]()), end="\n\n")
    compare(models, text, args)
