from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Trouble(_message.Message):
    __slots__ = ("delay_at_b_ms", "delay_at_c_ms", "failure_rate")
    DELAY_AT_B_MS_FIELD_NUMBER: _ClassVar[int]
    DELAY_AT_C_MS_FIELD_NUMBER: _ClassVar[int]
    FAILURE_RATE_FIELD_NUMBER: _ClassVar[int]
    delay_at_b_ms: int
    delay_at_c_ms: int
    failure_rate: float
    def __init__(self, delay_at_b_ms: _Optional[int] = ..., delay_at_c_ms: _Optional[int] = ..., failure_rate: _Optional[float] = ...) -> None: ...

class Item(_message.Message):
    __slots__ = ("id", "trouble")
    ID_FIELD_NUMBER: _ClassVar[int]
    TROUBLE_FIELD_NUMBER: _ClassVar[int]
    id: int
    trouble: Trouble
    def __init__(self, id: _Optional[int] = ..., trouble: _Optional[_Union[Trouble, _Mapping]] = ...) -> None: ...

class Stock(_message.Message):
    __slots__ = ("count", "time_left")
    COUNT_FIELD_NUMBER: _ClassVar[int]
    TIME_LEFT_FIELD_NUMBER: _ClassVar[int]
    count: int
    time_left: _containers.RepeatedCompositeFieldContainer[TimeLeft]
    def __init__(self, count: _Optional[int] = ..., time_left: _Optional[_Iterable[_Union[TimeLeft, _Mapping]]] = ...) -> None: ...

class TimeLeft(_message.Message):
    __slots__ = ("hop", "ms")
    HOP_FIELD_NUMBER: _ClassVar[int]
    MS_FIELD_NUMBER: _ClassVar[int]
    hop: str
    ms: int
    def __init__(self, hop: _Optional[str] = ..., ms: _Optional[int] = ...) -> None: ...

class Description(_message.Message):
    __slots__ = ("text",)
    TEXT_FIELD_NUMBER: _ClassVar[int]
    text: str
    def __init__(self, text: _Optional[str] = ...) -> None: ...

class Question(_message.Message):
    __slots__ = ("id", "offset")
    ID_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    id: int
    offset: int
    def __init__(self, id: _Optional[int] = ..., offset: _Optional[int] = ...) -> None: ...

class Token(_message.Message):
    __slots__ = ("index", "text")
    INDEX_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    index: int
    text: str
    def __init__(self, index: _Optional[int] = ..., text: _Optional[str] = ...) -> None: ...

class Payment(_message.Message):
    __slots__ = ("id", "cents", "trouble")
    ID_FIELD_NUMBER: _ClassVar[int]
    CENTS_FIELD_NUMBER: _ClassVar[int]
    TROUBLE_FIELD_NUMBER: _ClassVar[int]
    id: int
    cents: int
    trouble: Trouble
    def __init__(self, id: _Optional[int] = ..., cents: _Optional[int] = ..., trouble: _Optional[_Union[Trouble, _Mapping]] = ...) -> None: ...

class Receipt(_message.Message):
    __slots__ = ("payment_id", "cents")
    PAYMENT_ID_FIELD_NUMBER: _ClassVar[int]
    CENTS_FIELD_NUMBER: _ClassVar[int]
    payment_id: int
    cents: int
    def __init__(self, payment_id: _Optional[int] = ..., cents: _Optional[int] = ...) -> None: ...
# mypy: ignore-errors
