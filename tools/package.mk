# The static library, installing, and the rock.

PREFIX ?= /usr/local
VERSION := $(shell sed -n 's/^.define MOTH_VERSION "\(.*\)"/\1/p' src/moth.h)

.PHONY: install uninstall install-rock rock

core: $(BUILD)/libmoth.a

# It is one object, in which all that the shared library hides is local.
$(BUILD)/libmoth.a: $(LIBRARY)
	@echo 'LINK $@'
	@$(CC) -r -Wl,--unique -nostdlib $^ -o $(BUILD)/objects/libmoth.o
	@$(OBJCOPY) --localize-hidden $(BUILD)/objects/libmoth.o
	@rm -f $@ && $(AR) rcs $@ $(BUILD)/objects/libmoth.o

ROOT = $(DESTDIR)$(PREFIX)
SHARED_FILES := bin/moth include/moth.h lib/libmoth.so lib/libmoth.a lib/lua/5.1/moth.so lib/pkgconfig/moth.pc
OWN_FOLDERS := lib/moth lib/cmake/Moth share/moth
NATIVE_LIBRARIES = $(if $(EMULATE_CUDA),,$(if $(NVCC),$(BUILD)/libmoth_cuda.so)) $(wildcard $(MPI_LIBRARIES)) $(FFT_LIBRARY) \
	$(PROTOBUF_LIBRARY)
in_root = $(foreach path,$1,'$(ROOT)/$(path)')
fill_in = sed 's|@PREFIX@|$(subst &,\&,$(PREFIX))|; s|@VERSION@|$(VERSION)|' tools/package/$1 >'$(ROOT)/$2/$1' && chmod 644 '$(ROOT)/$2/$1'

# Moth seeks its native libraries beside itself, so the launcher lies with them, and bin has a link to it. The Lua
# modules are inside the library; their sources are installed for readers and editors.
install: all
	@install -d $(call in_root,$(dir $(SHARED_FILES)) $(OWN_FOLDERS))
	@install -m 644 src/moth.h $(call in_root,include)
	@install -m 644 $(BUILD)/libmoth.a $(call in_root,lib)
	@install $(BUILD)/libmoth.so $(NATIVE_LIBRARIES) $(call in_root,lib/moth)
	@ln -sf moth/libmoth.so $(call in_root,lib/libmoth.so)
	@$(call fill_in,moth.pc,lib/pkgconfig)
	@$(call fill_in,MothConfig.cmake,lib/cmake/Moth)
	@$(call fill_in,MothConfigVersion.cmake,lib/cmake/Moth)
ifneq ($(EMBEDDED),)
	@install $(BUILD)/moth $(call in_root,lib/moth)
	@ln -sf ../lib/moth/moth $(call in_root,bin/moth)
	@ln -sf ../../moth/libmoth.so $(call in_root,lib/lua/5.1/moth.so)
	@rm -rf $(call in_root,share/moth/lua)
	@for file in $(EMBEDDED:lua/%=%); do install -D -m 644 lua/$$file $(call in_root,share/moth/lua/moth)/$$file || exit; done
	@install -m 644 annotations/*.lua $(call in_root,share/moth/lua)
endif
	@echo 'INSTALL $(ROOT)'

uninstall:
	@rm -f $(call in_root,$(SHARED_FILES))
	@rm -rf $(call in_root,$(OWN_FOLDERS))
	@echo 'UNINSTALL $(ROOT)'

# What the rockspec runs. The launcher's run path is where LuaRocks then puts the libraries.
install-rock:
	@$(SUBMAKE) $(BUILD)/moth $(BUILD)/libmoth.so fft protobuf LDFLAGS='$(LDFLAGS) -Wl,-rpath,\$$$$ORIGIN/../lib/lua/5.1'
	@install -D $(BUILD)/libmoth.so '$(ROCK_LIBDIR)/moth.so'
	@install -D $(BUILD)/moth '$(ROCK_BINDIR)/moth'
	@$(foreach library,$(FFT_LIBRARY) $(PROTOBUF_LIBRARY),install $(library) '$(ROCK_LIBDIR)' &&) true

# Writes the rockspec for a repository, and packs what is committed there as a source rock.
ROCK_URL ?= git+file://$(CURDIR)
rock:
	@mkdir -p $(BUILD)
	@sed '/^source = /s|".*"|"$(ROCK_URL)"|' moth-dev-1.rockspec >$(BUILD)/moth-dev-1.rockspec
	@cd $(BUILD) && luarocks pack moth-dev-1.rockspec
