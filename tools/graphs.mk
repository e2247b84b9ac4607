# The programs around graphs.

# The loop that a compiled step is measured against.
bench-programs: $(BUILD)/bench/particles

$(BUILD)/bench/particles: bench/particles.c bench/best.h
	@mkdir -p $(@D)
	@$(CC) -std=c11 -D_GNU_SOURCE $(WARNINGS) -O3 -march=native -fno-trapping-math $< -o $@
