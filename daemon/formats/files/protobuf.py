"""Protobuf parsers for just the fields that we read, so that neither TensorBoard nor W&B is imported."""

from collections.abc import Callable, Mapping
from typing import Any

from rollwatch.processors.events import Skipped

DAMAGED = Skipped("damaged")

# Each message's fields by name, with a number and a type. A type is a scalar's or a message's, with `[]` if repeated.
Schema = Mapping[str, Mapping[str, tuple[int, str]]]
Parser = Callable[[bytes], Any]


def parser_for(schema: Schema) -> Parser:
    """Return a function that parses the schema's first message, or gives None."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
    from google.protobuf.message import DecodeError

    described = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="schema.proto", syntax="proto2")
    for message_name, fields in schema.items():
        message = file.message_type.add(name=message_name)
        for name, (number, declared) in fields.items():
            kind = declared.removesuffix("[]")
            field = message.field.add(name=name, number=number)
            field.label = described.LABEL_OPTIONAL if kind == declared else described.LABEL_REPEATED
            if kind in schema:
                field.type, field.type_name = described.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = described.Type.Value(f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    from_string = message_factory.GetMessageClass(pool.FindMessageTypeByName(next(iter(schema)))).FromString

    def parse(payload: bytes) -> Any:
        try:
            return from_string(payload)
        except DecodeError:
            return None

    return parse
