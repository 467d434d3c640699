// The library's two entry points. The kernel's source is included ahead of this file.

template <class Struct>
Struct params_of(void (*)(Struct));
using EmulatedParams = decltype(params_of(EMULATED_KERNEL));

extern "C" [[gnu::visibility("default")]] int params_bytes() { return sizeof(EmulatedParams); }

extern "C" [[gnu::visibility("default")]] const char* emulate(const void* launch,
                                                              const void* bytes) {
  static EmulatedParams params;
  memcpy((void*)&params, bytes, sizeof params);
  memcpy(&emu::launch, launch, sizeof emu::launch);
  emu::body = [] { EMULATED_KERNEL(params); };
  return emu::run_grid();
}
