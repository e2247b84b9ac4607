require("spec.dlpack")("cuda")
