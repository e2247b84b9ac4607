# The programs around graphs.

# The loop that a compiled step is measured against.
bench-programs: $(BUILD)/bench/particles

$(BUILD)/bench/particles: bench/particles.c bench/best.h
	@mkdir -p $(@D)
	@$(CC) -std=c11 -D_GNU_SOURCE $(WARNINGS) -O3 -march=native -fno-trapping-math $< -o $@

# Fuzzes the reader of graph files for FUZZ_SECONDS, with checksums off. It needs clang with libFuzzer.
FUZZ_SECONDS ?= 600
FUZZED = $(BUILD)/fuzzed

.PHONY: fuzz-graphs
fuzz-graphs:
	@$(MAKE) --no-print-directory $(FUZZED)/graph_fuzzer BUILD=$(FUZZED) CC=clang LTO= SCRIPTS=none GRAPHS=yes \
		SIMD=portable BLAS=no CPPFLAGS='-DFUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION -D__SANITIZE_ADDRESS__' \
		CFLAGS='-O1 -g1 -w -fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all'
	@mkdir -p $(FUZZED)/graphs
	@cp spec/files/*.mothgraph $(FUZZED)/graphs
	$(FUZZED)/graph_fuzzer -max_total_time=$(FUZZ_SECONDS) -timeout=30 -artifact_prefix=$(FUZZED)/ $(FUZZED)/graphs

$(BUILD)/graph_fuzzer: $(BUILD)/objects/tests/graph_fuzzer.o $(OBJECTS)
	@$(LINK) -fsanitize=fuzzer $^ $(LIBS) -o $@
