/* For libFuzzer: decodes an ONNX model. */
#define READ "moth.decode(bytes)"

#include "scripted.h"
