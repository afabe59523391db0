"""torch's nested containers of tensors, which have no public name."""

from torch.utils._pytree import tree_flatten, tree_unflatten

__all__ = ["tree_flatten", "tree_unflatten"]
