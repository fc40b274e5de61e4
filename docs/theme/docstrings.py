"""A Griffe extension that fits the docstrings and signatures to the API reference."""

import ast
import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

import griffe

DOCTEST = re.compile(r"^>>> .*(?:\n.+)*", re.M)
CODE = re.compile(r"(```.*?```|`[^`]*`)", re.S)
# Markdown's own characters, where they are maths. An underscore within a word is safe as it is.
MARKUP = re.compile(r"[*\[\]]|(?<!\w)_|_(?!\w)")
RECORDS = {"equinox.Module", "typing.NamedTuple"}
DECORATORS = {"dataclasses.dataclass", "flax.struct.dataclass"}


class Reference(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        """Fence the doctests, and escape the rest."""
        if obj.docstring:
            parts = CODE.split(DOCTEST.sub(r"```pycon\n\g<0>\n```", obj.docstring.value))
            parts[::2] = [MARKUP.sub(r"\\\g<0>", part) for part in parts[::2]]
            obj.docstring.value = "".join(parts)

    def on_function_instance(self, *, node: Any, func: griffe.Function, **_: Any) -> None:
        for argument in ast.walk(node.args):
            if isinstance(argument, ast.arg) and argument.arg in func.parameters:
                func.parameters[argument.arg].annotation = _annotation(argument.annotation, func)
        func.returns = _annotation(node.returns, func)

    def on_attribute_instance(self, *, node: Any, attr: griffe.Attribute, **_: Any) -> None:
        if isinstance(node, ast.FunctionDef):
            attr.annotation = _annotation(node.returns, attr)
        elif isinstance(node, ast.Assign) and isinstance(node.value, ast.Subscript):
            attr.value = _annotation(node.value, attr)
        elif isinstance(node, ast.AnnAssign):
            attr.annotation = _annotation(node.annotation, attr)
            if isinstance(attr.parent, griffe.Class) and not _is_class_variable(node):
                attr.parent.extra["reference"].setdefault("fields", []).append(_field(node, attr))

    def on_function(self, *, func: griffe.Function, **_: Any) -> None:
        """Spell out type aliases, and give an override its base's docstring if it has none."""
        for parameter in func.parameters:
            parameter.annotation = _expand(parameter.annotation, func)
        func.returns = _expand(func.returns, func)
        if isinstance(func.parent, griffe.Class) and func.name != "__init__":
            for base in func.parent.mro():
                if func.name in base.members and not func.docstring:
                    func.docstring = base[func.name].docstring

    def on_class(self, *, cls: griffe.Class, **_: Any) -> None:
        """Show a record's fields as its constructor, and drop attributes with nothing to say."""
        family = [*reversed(cls.mro()), cls]
        written = any("__init__" in c.members and c["__init__"].lineno for c in family)
        fields = {f.name: f for c in family for f in c.extra["reference"].get("fields", [])}
        if fields and not written and any(map(_is_record, family)):
            parameters = griffe.Parameters(griffe.Parameter("self"), *fields.values())
            cls.set_member("__init__", griffe.Function("__init__", parameters=parameters, lineno=0))
        for name, member in list(cls.members.items()):
            if member.is_attribute and not member.docstring and "property" not in member.labels:
                del cls.members[name]


def _annotation(node: ast.expr | None, owner: Any) -> Any:
    """Griffe would read a jaxtyping shape as a forward reference, and drop its quotes."""
    if node is None:
        return None
    shaped = False
    for part in ast.walk(node):
        match part:
            case ast.Subscript(
                slice=ast.Tuple(elts=[ast.Name(id="Array"), ast.Constant() as shape])
            ):
                shape.value, shaped = str(shape.value).strip(), True
    return griffe.safe_get_expression(node, parent=owner.parent, parse_strings=not shaped)


def _expand(annotation: Any, owner: Any) -> Any:
    """With each alias like `Rows = Int[Array, " batch"]` replaced by what it stands for."""
    match annotation:
        case griffe.ExprName(name=name) if name in owner.module.members:
            with suppress(griffe.AliasResolutionError):  # another package's
                member = owner.module[name]
                if member.is_attribute and isinstance(member.value, griffe.ExprSubscript):
                    return member.value
        case griffe.ExprSubscript(slice=inner):
            return replace(annotation, slice=_expand(inner, owner))
        case griffe.ExprTuple(elements=parts) | griffe.ExprList(elements=parts):
            return replace(annotation, elements=[_expand(part, owner) for part in parts])
        case griffe.ExprBinOp(left=left, right=right):
            return replace(annotation, left=_expand(left, owner), right=_expand(right, owner))
    return annotation


def _field(node: ast.AnnAssign, attr: Any) -> griffe.Parameter:
    default = node.value
    if isinstance(default, ast.Call) and ast.unparse(default.func).endswith("field"):
        options = {keyword.arg: keyword.value for keyword in default.keywords}
        factory = options.get("default_factory")
        default = ast.Call(factory, [], []) if factory else options.get("default")
    return griffe.Parameter(
        attr.name,
        annotation=attr.annotation,
        kind=griffe.ParameterKind.positional_or_keyword,
        default=default and griffe.safe_get_expression(default, attr.parent, parse_strings=False),
    )


def _is_class_variable(node: ast.AnnAssign) -> bool:
    return bool(re.search(r"\b(AbstractVar|ClassVar)\b", ast.unparse(node.annotation)))


def _is_record(cls: Any) -> bool:
    bases = {getattr(base, "canonical_path", base) for base in cls.bases}
    return bool(bases & RECORDS or {d.callable_path for d in cls.decorators} & DECORATORS)
