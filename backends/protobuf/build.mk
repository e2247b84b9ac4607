# The wire format of ONNX files, $(BUILD)/libmoth_protobuf.so, where there is nanopb. NANOPB names its static library,
# and NANOPB= leaves ONNX out.

NANOPB ?= $(wildcard $(shell $(CC) -print-file-name=libprotobuf-nanopb.a 2>/dev/null))
WANTS_PROTOBUF := $(filter lua/onnx/%,$(EMBEDDED))
PROTOBUF_LIBRARY := $(and $(WANTS_PROTOBUF),$(NANOPB),$(BUILD)/libmoth_protobuf.so)

.PHONY: protobuf
core: protobuf
protobuf: $(PROTOBUF_LIBRARY)
	@$(if $(PROTOBUF_LIBRARY),,$(if $(WANTS_PROTOBUF),echo 'ONNX is left out: it needs nanopb (on Debian: libnanopb-dev).'))

$(BUILD)/libmoth_protobuf.so: $(BUILD)/objects/backends/protobuf/wire.o
	@echo 'LINK $@'
	@$(LINK) $(LTO) -shared -Wl,--exclude-libs,ALL $< $(NANOPB) -o $@
