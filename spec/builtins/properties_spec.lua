require("spec.support.properties")("cpu", 400)
