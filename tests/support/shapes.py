"""What a type looks like once it is encoded, leaving out names of classes and the order of a map's fields."""

from typing import Any

from msgspec import inspect


def shape_of(kind: Any) -> Any:
    return _shape(inspect.type_info(kind))


def _shape(info: inspect.Type) -> Any:
    match info:
        case inspect.StructType(array_like=True):
            return [{field.encode_name: _shape(field.type)} for field in info.fields]
        case inspect.StructType():
            return dict(sorted((field.encode_name, _shape(field.type)) for field in info.fields))
        case inspect.UnionType():
            return ["one of", *map(_shape, info.types)]
        case inspect.DictType():
            return ["map", _shape(info.key_type), _shape(info.value_type)]
        case inspect.CollectionType():
            return ["list", _shape(info.item_type)]
        case inspect.TupleType():
            return ["tuple", *map(_shape, info.item_types)]
        case inspect.LiteralType():
            return " | ".join(map(str, info.values))
    return type(info).__name__.removesuffix("Type").lower()
