# The native libraries that the tests build against Moth.

.PHONY: plugins

INSTALLED = $(BUILD)/tests/installed
PLUGINS := $(basename $(notdir $(wildcard tests/plugins/*)))

programs: plugins

plugins: $(PLUGINS:%=$(BUILD)/tests/plugins/lib%.so) $(INSTALLED)/plugin/libparticles.so

$(BUILD)/tests/plugins/lib%.so: tests/plugins/%.c src/moth.h
	@mkdir -p $(@D)
	@echo 'CC $<'
	@$(CC) -std=c11 -Wpedantic -Isrc $(WARNINGS) $(CFLAGS) -shared -fPIC $< -o $@

$(BUILD)/tests/plugins/lib%.so: tests/plugins/%.cpp src/moth.h
	@mkdir -p $(@D)
	@echo 'CC $<'
	@$(CC) -std=c++11 -Wpedantic -Isrc $(CXX_WARNINGS) $(CFLAGS) -fno-exceptions -shared -fPIC $< -o $@

# A copy of the example is built by its own Makefile, which finds only the installed header.
$(INSTALLED)/plugin/libparticles.so: $(wildcard examples/plugin/*) $(BUILD)/moth $(BUILD)/moth.so $(BUILD)/libmoth.a $(FFT_LIBRARY) \
		$(PROTOBUF_LIBRARY) tools/package.mk $(wildcard tools/package/*)
	@rm -rf $(INSTALLED)
	@$(MAKE) --no-print-directory -o all install NVCC= PREFIX='$(abspath $(INSTALLED))' DESTDIR=
	@cp -r examples/plugin $(@D)
	@PKG_CONFIG_PATH='$(abspath $(INSTALLED))'/lib/pkgconfig $(MAKE) -s -B -C $(@D) CFLAGS='$(CFLAGS) $(WARNINGS)'
