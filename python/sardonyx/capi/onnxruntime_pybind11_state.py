"""Sardonyx's exceptions under ONNX Runtime's names."""

import sardonyx

EPFail = sardonyx.DeviceError
Fail = RuntimeException = sardonyx.Error
InvalidArgument = sardonyx.InvalidArgument
InvalidGraph = InvalidProtobuf = sardonyx.InvalidModel
NoSuchFile = OSError
NotImplemented = sardonyx.Unsupported
