# Windows, by MinGW-w64: the zip, and its tests under Wine.

.PHONY: windows test-windows windows-zip windows-programs

MINGW := x86_64-w64-mingw32
FOR_WINDOWS = $(abspath $(TOOLS))/windows
# WINDOWS_OPTIONS sets variables for this build alone.
MAKE_FOR_WINDOWS = BUILD=$(BUILD)/windows HOST_CC='$(CC)' CC=$(MINGW)-gcc CXX=$(MINGW)-g++ BLAS_FOLDER= \
	CFLAGS=$(if $(IS_SMALL),-Os,-O3) $(WINDOWS_OPTIONS)
# These use fork, ucontext and the files of control groups.
NOT_ON_WINDOWS := $(patsubst %,tests/%_test,blas stack quota)
WINDOWS_SUITES ?= c main native lockstep windows

windows:
	@$(SETUP) windows $(TOOLS)
	@$(SUBMAKE) windows-zip $(MAKE_FOR_WINDOWS)

test-windows:
	@$(SETUP) test-windows $(TOOLS)
	@$(SUBMAKE) windows-programs
	@MOTH_RUNNER='tools/platforms/wine.sh run' MOTH_CPATH='$(FOR_WINDOWS)/tests/?.dll' MOTH_SKIP='$(NOT_ON_WINDOWS)' \
		tools/platforms/wine.sh serve $(TOOLS)/wine tools/test.sh $(addsuffix =$(BUILD)/windows,$(WINDOWS_SUITES))

ifeq ($(IS_WINDOWS),)

windows-programs:
	@$(MAKE) --no-print-directory $@ $(MAKE_FOR_WINDOWS)

else

LUA_DLL = $(FOR_WINDOWS)/bin/lua51.dll
WINDOWS_LINK = $(CC) $(DROP_UNUSED) $(CFLAGS) $(LDFLAGS) -static -s
# LuaJIT's parser and its errors run on the C stack, which gets Linux's 8 MB.
LARGE_STACK := -Wl,--stack,8388608
ZIP_NAME = moth-$(VERSION)-windows-x64

windows-zip: $(BUILD)/$(ZIP_NAME).zip

$(BUILD)/moth.dll $(BUILD)/libmoth.dll.a $(BUILD)/moth.def &: $(LIBRARY) tools/platforms/launcher.def
	@echo 'LINK $(BUILD)/moth.dll'
	@$(WINDOWS_LINK) -shared $^ $(if $(EMBEDDED),$(LUA_DLL)) -o $(BUILD)/moth.dll \
		-Wl,--out-implib,$(BUILD)/libmoth.dll.a,--output-def,$(BUILD)/moth.def

$(BUILD)/objects/launcher.o: tools/platforms/launcher.rc tools/platforms/launcher.manifest
	@mkdir -p $(@D)
	@$(MINGW)-windres -I$(<D) $< $@

$(BUILD)/moth.exe: $(LAUNCHER) $(BUILD)/objects/launcher.o $(BUILD)/libmoth.dll.a
	@echo 'LINK $@'
	@$(WINDOWS_LINK) $(LTO) $(LARGE_STACK) $^ $(LUA_DLL) -o $@

$(BUILD)/moth_fft.dll: backends/fft/pocketfft.cpp backends/common/fourier.h
	@mkdir -p $(@D)
	@echo 'CXX $<'
	@$(CXX) $(FFT_LANGUAGE) -w $(CFLAGS) -shared -static -s $< -o $@

# The headers of nanopb, cmocka and DLPack are the same for every platform.
$(BUILD)/objects/backends/protobuf/%.o: CPPFLAGS += -idirafter /usr/include
$(BUILD)/objects/tests/%.o: CPPFLAGS += -idirafter /usr/include
$(BUILD)/moth_protobuf.dll: $(BUILD)/objects/backends/protobuf/wire.o
	@echo 'LINK $@'
	@$(WINDOWS_LINK) $(LTO) -shared $^ $(FOR_WINDOWS)/lib/libprotobuf-nanopb.a -o $@

OWN_FILES = $(addprefix $(BUILD)/,moth.dll $(if $(EMBEDDED),moth.exe) $(if $(WANTS_FFT),moth_fft.dll) $(if $(WANTS_PROTOBUF),moth_protobuf.dll))
OTHER_DLLS = $(addprefix $(FOR_WINDOWS)/bin/,$(if $(EMBEDDED),lua51.dll) $(if $(HAS_BLAS),openblas.dll) \
	$(if $(filter lua/io/%,$(EMBEDDED)),jansson.dll zip.dll zlib1.dll))

$(BUILD)/$(ZIP_NAME).zip: $(OWN_FILES) $(OTHER_DLLS) src/moth.h tools/platforms/README.txt
	@echo 'ZIP $@'
	@rm -rf $@ $(@:.zip=) && mkdir -p $(addprefix $(@:.zip=)/,bin include lib)
	@cp $(OWN_FILES) $(OTHER_DLLS) $(@:.zip=)/bin
	@cp src/moth.h $(@:.zip=)/include
	@cp $(BUILD)/libmoth.dll.a $(BUILD)/moth.def $(@:.zip=)/lib
	@cp -r $(FOR_WINDOWS)/licenses tools/platforms/README.txt $(@:.zip=)
	@cp LICENSE $(@:.zip=)/licenses/moth.txt
	@sed '/\*\//q' $(POCKETFFT) >$(@:.zip=)/licenses/pocketfft.txt
	@cd $(@D) && zip -qr $(@F) $(ZIP_NAME) && rm -r $(ZIP_NAME)

# ---- The tests ----

UNZIPPED = $(BUILD)/unzipped
$(UNZIPPED)/README.txt: $(BUILD)/$(ZIP_NAME).zip
	@rm -rf $(@D) && unzip -qDD $< -d $(BUILD) && mv $(<:.zip=) $(@D)
	@mkdir -p $(BUILD)/tests && ln -sf $(OTHER_DLLS) $(BUILD) && ln -sf $(abspath $(@D))/bin/*.dll $(BUILD)/tests

$(BUILD)/tests/%_test.exe: $(BUILD)/objects/tests/%_test.o $(LIBRARY)
	@mkdir -p $(@D)
	@echo 'LINK $@'
	@$(WINDOWS_LINK) $(LTO) $(LARGE_STACK) $^ $(FOR_WINDOWS)/lib/libcmocka.a $(LUA_DLL) -lpthread -o $@

# Plugins and hosts have only what the zip holds.
AGAINST_THE_ZIP = mkdir -p $(@D) && $(CC) $(CFLAGS) -I$(UNZIPPED)/include $(filter %.c %.cpp,$^) -L$(UNZIPPED)/lib -lmoth -o $@

$(BUILD)/tests/plugins/%.dll: $$(wildcard tests/plugins/$$*.*) $(UNZIPPED)/README.txt
	@echo 'CC $<'
	@$(AGAINST_THE_ZIP) -shared -fno-exceptions

$(BUILD)/tests/particles.dll: $(wildcard examples/plugin/*.[ch]) $(UNZIPPED)/README.txt
	@echo 'CC examples/plugin'
	@$(AGAINST_THE_ZIP) -shared

$(BUILD)/tests/policy.exe: examples/policy/main.c $(UNZIPPED)/README.txt
	@echo 'CC $<'
	@$(AGAINST_THE_ZIP)

$(BUILD)/tests/game.exe: tests/windows/game.c
	@mkdir -p $(@D)
	@echo 'CC $<'
	@$(CC) $(LANGUAGE) $(WARNINGS) $(CFLAGS) $< $(LUA_DLL) -o $@

windows-programs: $(patsubst %,$(BUILD)/%.exe,$(filter-out $(NOT_ON_WINDOWS),$(C_TESTS)) tests/policy tests/game) \
	$(patsubst %,$(BUILD)/tests/%.dll,particles $(addprefix plugins/,$(filter-out mismatched,$(PLUGINS))))

endif
