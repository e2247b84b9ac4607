--- The messages of onnx.proto, with the fields that Moth reads or writes. Others are skipped.
local protobuf = require("moth.onnx.protobuf")

return protobuf.schemas({
  Model = "1 int ir_version, 2 string producer_name, 3 string producer_version, 7 Graph graph, "
    .. "8 OperatorSet[] opset_import, 14 Entry[] metadata_props, 25 Function[] functions",
  OperatorSet = "1 string domain, 2 int version",
  Entry = "1 string key, 2 string value",
  Function = "1 string name, 4 string[] input, 5 string[] output, 7 Node[] node, 9 OperatorSet[] opset_import, "
    .. "10 string domain, 11 Attribute[] attribute_proto, 13 string overload",
  Graph = "1 Node[] node, 2 string name, 5 Tensor[] initializer, 11 ValueInfo[] input, 12 ValueInfo[] output, "
    .. "13 ValueInfo[] value_info, 15 Opaque[] sparse_initializer",
  Node = "1 string[] input, 2 string[] output, 3 string name, 4 string op_type, 5 Attribute[] attribute, "
    .. "7 string domain, 8 string overload",
  Attribute = "1 string name, 2 float f, 3 int i, 4 string s, 5 Tensor t, 6 Graph g, 7 float[] floats, 8 int[] ints, "
    .. "9 string[] strings, 20 int type, 21 string ref_attr_name",
  Tensor = "1 int[] dims, 2 int data_type, 4 span[] float_data, 5 span[] int32_data, 7 span[] int64_data, "
    .. "8 string name, 9 span raw_data, 10 span[] double_data, 11 span[] uint64_data, 13 Entry[] external_data, "
    .. "14 int data_location",
  ValueInfo = "1 string name, 2 Type type, 4 Entry[] metadata_props",
  Type = "1 TensorType tensor_type, 4 Container sequence_type, 5 Opaque map_type, 8 Opaque sparse_tensor_type, "
    .. "9 Container optional_type",
  Container = "1 Type elem_type",
  TensorType = "1 int elem_type, 2 Shape shape",
  Shape = "1 Dimension[] dim",
  Dimension = "1 int dim_value, 2 string dim_param",
  Opaque = "",
})
