/* For libFuzzer: decodes an ONNX model. */
#define READ "moth.decode(bytes)"
#define KEEPS "true"

#include "scripted.h"
