// Follows a kernel's source. EMULATE(name) then gives the library an entry point for that function.

template <class Params>
const char* emulate(void (*kernel)(Params), const void* launch, const void* bytes) {
  static Params params;
  static void (*chosen)(Params);
  memcpy((void*)&params, bytes, sizeof params);
  memcpy(&emu::launch, launch, sizeof emu::launch);
  chosen = kernel;
  emu::body = [] { chosen(params); };
  return emu::run_grid();
}

#define EMULATE(name)                                                                     \
  extern "C" [[gnu::visibility("default")]] const char* emulate_##name(const void* launch, \
                                                                       const void* bytes) { \
    return emulate(name, launch, bytes);                                                  \
  }
