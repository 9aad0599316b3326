"""A model's modules and tensors under the names that its author gave them."""

from torch import Tensor, nn

# The attribute under which torch.compile, FSDP and the checkpoint wrapper keep the user's module.
WRAPPED_AS = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)


def wrapped_by(module: nn.Module) -> nn.Module | None:
    """The module inside a wrapper, or None if `module` is not one."""
    children = module._modules
    if not children:
        return None
    if isinstance(module, _PARALLEL):
        return module.module
    if "_forward_module" in children:  # Lightning Fabric
        return children["_forward_module"]
    return next((children[key] for key in WRAPPED_AS if key in children), None)


def unwrap(module: nn.Module) -> nn.Module:
    """The user's own module inside any number of wrappers."""
    while (inner := wrapped_by(module)) is not None:
        module = inner
    return module


def named_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Each module once, parents first, without wrappers. The root's name is empty."""
    found: dict[str, nn.Module] = {}
    seen: set[int] = set()

    def visit(name: str, module: nn.Module) -> None:
        module = unwrap(module)
        if id(module) not in seen:
            seen.add(id(module))
            found[name] = module
            for key, child in module._modules.items():
                if child is not None:
                    visit(join(name, key), child)

    visit("", model)
    return found


def named_parameters(model: nn.Module) -> dict[str, Tensor]:
    """Each parameter once, so tied weights stand under their first name."""
    return _named_tensors(model, "_parameters")


def named_buffers(model: nn.Module) -> dict[str, Tensor]:
    return _named_tensors(model, "_buffers")


def join(parent: str, child: str) -> str:
    return f"{parent}.{child}" if parent else child


def _named_tensors(model: nn.Module, store: str) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    seen: set[int] = set()
    for name, module in named_modules(model).items():
        head = f"{name}." if name else ""
        for key, tensor in getattr(module, store).items():
            if tensor is not None and id(tensor) not in seen:
                seen.add(id(tensor))
                found[head + key] = tensor
    return found
