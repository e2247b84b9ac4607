# The long runs, which CI has no time for. `make fuzz` does all but the first.
#
#   test-limits      the long jobs of spec/system/limits_spec.lua, at their full size
#   fuzz-calls       FUZZ_CALLS hostile calls from the seed FUZZ_SEED on, under the sanitizers; see spec/fuzz
#   fuzz-memory      the failure of each allocation, in a fresh state each time, likewise
#   fuzz-graphs, fuzz-onnx, fuzz-schemas, fuzz-tensors, fuzz-torch
#                    a parser for FUZZ_SECONDS, from its own samples. They need clang with libFuzzer

FUZZ_CALLS ?= 1000000
FUZZ_SEED ?= 1
FUZZ_SECONDS ?= 600
PARSERS := $(basename $(notdir $(wildcard tests/fuzzers/*.c)))
CHECKED = $(BUILD)/asan
FUZZED = $(BUILD)/fuzzed

.PHONY: test-limits fuzz fuzz-calls fuzz-memory $(PARSERS:%=fuzz-%)
# tools/test.sh says why.
fuzz-%: export LSAN_OPTIONS = intercept_tls_get_addr=0
fuzz: fuzz-calls fuzz-memory $(PARSERS:%=fuzz-%)

test-limits:
	@$(SETUP) test $(TOOLS)
	@$(SUBMAKE) core
	@MOTH_THOROUGH=1 SPEC=spec/system/limits_spec.lua tools/test.sh commands=$(BUILD)

MAKE_CHECKED = $(SUBMAKE) BUILD=$(CHECKED) SIMD=portable LTO= CFLAGS='-O1 -g1 $(SANITIZERS)'

fuzz-calls:
	@$(SETUP) fuzz $(TOOLS)
	@$(MAKE_CHECKED) $(CHECKED)/moth fft protobuf
	ASAN_OPTIONS=hard_rss_limit_mb=2000 $(CHECKED)/moth spec/fuzz/main.lua $(FUZZ_SEED) $(FUZZ_CALLS)

fuzz-memory:
	@$(SETUP) fuzz $(TOOLS)
	@$(MAKE_CHECKED) $(CHECKED)/tests/exhaustion_test test-libraries
	MOTH_THOROUGH=1 $(CHECKED)/tests/exhaustion_test

# Each puts its samples in the folder $1.
SAMPLES.graphs = cp spec/io/files/*.mothgraph $1
SAMPLES.schemas = grep -o '`[^`]* -> [^`]*`' docs/ops.md | tr -d '`\\' | { i=0; while read -r schema; do \
	printf 'game::%s' "$$schema" >$1/$$((i += 1)); done; }
SAMPLES.tensors = cp spec/io/files/*.np[yz] spec/io/files/*.safetensors spec/io/files/torch/*.json $1 && \
	mkdir -p $(FUZZED)/shards && cp spec/io/files/torch/model-* $(FUZZED)/shards
SAMPLES.torch = cp spec/io/files/torch/*.pt spec/io/files/torch/*.zip $1
SAMPLES.onnx = cp spec/onnx/files/*.onnx $1

# The leak checker cannot see into Lua's heap, so these count their tensors themselves.
OPTIONS.torch = ASAN_OPTIONS=detect_leaks=0
OPTIONS.tensors = $(OPTIONS.torch) SHARDS=$(FUZZED)/shards
OPTIONS.onnx = $(OPTIONS.torch) LD_LIBRARY_PATH=$(FUZZED)

# A graph's checksums are off in this build. An input that fails is written beside the fuzzer.
$(PARSERS:%=fuzz-%): fuzz-%:
	@$(SETUP) fuzz $(TOOLS)
	@$(SUBMAKE) $(FUZZED)/fuzzers/$* protobuf BUILD=$(FUZZED) CC=clang LTO= SIMD=portable BLAS=no \
		CPPFLAGS='-DFUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION -D__SANITIZE_ADDRESS__' \
		CFLAGS='-O1 -g1 -w -fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all'
	@mkdir -p $(FUZZED)/samples/$*
	@$(call SAMPLES.$*,$(FUZZED)/samples/$*)
	$(OPTIONS.$*) $(FUZZED)/fuzzers/$* -max_total_time=$(FUZZ_SECONDS) -timeout=30 -artifact_prefix=$(FUZZED)/fuzzers/$*- \
		$(FUZZED)/samples/$*

$(BUILD)/fuzzers/%: $(BUILD)/objects/tests/fuzzers/%.o $(OBJECTS) $(BUILD)/objects/scripts.o
	@mkdir -p $(@D)
	@echo 'LINK $@'
	@$(LINK) -fsanitize=fuzzer -rdynamic $^ $(LUAJIT_LIBS) $(LIBS) -o $@
