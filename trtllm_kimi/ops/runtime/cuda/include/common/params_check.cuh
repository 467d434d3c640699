// Follows a kernel's source, ahead of what `Struct.assertions` in params.py writes: a function that
// is never called, and compiles only if Python and C++ agree on the kernel's parameter struct.
#pragma once
#pragma nv_diag_suppress 177  // nothing here is used

namespace params_check {

enum Kind { INTEGER, REAL, POINTER, OTHER };

template <class T>
constexpr Kind kind_of = __is_class(T) ? OTHER : INTEGER;
template <class T>
constexpr Kind kind_of<T*> = POINTER;
template <>
inline constexpr Kind kind_of<float> = REAL;
template <>
inline constexpr Kind kind_of<double> = REAL;

template <class Struct>
Struct struct_of(void (*)(Struct));
template <class T>
T plain(T);

}  // namespace params_check

#ifdef __CUDACC_RTC__  // NVRTC has no offsetof
#define OFFSET_OF(Struct, field) __INTADDR__(&static_cast<Struct*>(nullptr)->field)
#else
#define OFFSET_OF __builtin_offsetof
#endif

#define CHECK_PARAMS(function, size)                                                   \
  inline void check_##function(decltype(params_check::struct_of(function))& params) {  \
    using Checked = decltype(params_check::struct_of(function));                       \
    static_assert(sizeof(Checked) == size, "Python gives the struct " #size " bytes");

#define CHECK_FIELD(field, offset, size, kind)                                                 \
  static_assert(OFFSET_OF(Checked, field) == offset && sizeof(params.field) == size &&         \
                    params_check::kind_of<decltype(params_check::plain(params.field))> ==      \
                        params_check::kind,                                                    \
                "Python has " #field " at offset " #offset ", as " #size " bytes of " #kind);
