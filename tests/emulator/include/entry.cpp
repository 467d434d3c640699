// The library's entry point. The kernel's source and params_check.cuh come ahead of this file.

using EmulatedParams = decltype(params_check::struct_of(EMULATED_KERNEL));

extern "C" [[gnu::visibility("default")]] const char* emulate(const void* launch,
                                                              const void* bytes) {
  static EmulatedParams params;
  memcpy((void*)&params, bytes, sizeof params);
  memcpy(&emu::launch, launch, sizeof emu::launch);
  emu::body = [] { EMULATED_KERNEL(params); };
  return emu::run_grid();
}
