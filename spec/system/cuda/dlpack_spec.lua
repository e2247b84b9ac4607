require("spec.support.dlpack")("cuda")
