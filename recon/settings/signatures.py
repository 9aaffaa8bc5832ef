"""Showing the options in a function's signature and docstring, for `help` and Jupyter."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar, get_args

from recon.settings.options import ALL_GROUPS, Options, specs

_Function = TypeVar("_Function", bound=Callable[..., Any])
_CONFIG_HELP = "Options in a TOML file. Keywords override them."


def takes_options(**defaults: Any) -> Callable[[_Function], _Function]:
    """Decorate a function that ends in `**options: Unpack[SomeKeywords]`.

    `defaults` are those in which the function differs from `Options`.
    """

    def decorate(function: _Function) -> _Function:
        signature, known = inspect.signature(function), specs(ALL_GROUPS)
        *parameters, options = signature.parameters.values()
        lines = [inspect.cleandoc(function.__doc__ or ""), "", "Other Parameters", "-" * 16]
        for name, kind in get_args(options.annotation)[0].__annotations__.items():
            default = defaults.get(name, getattr(Options, name, None))
            parameters.append(
                inspect.Parameter(name, options.KEYWORD_ONLY, default=default, annotation=kind)
            )
            lines += [name, f"    {known[name].help if name in known else _CONFIG_HELP}"]
        function.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        function.__doc__ = "\n".join(lines)
        return function

    return decorate
