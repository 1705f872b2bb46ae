// An XLA custom call that takes its time without using the CPU, as a step on a TPU does.

#include <chrono>
#include <thread>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

// The result is the argument's own buffer. It is there to put the call between one step's weights and the next's.
static ffi::Error Wait(ffi::AnyBuffer, ffi::Result<ffi::AnyBuffer>, double ms) {
  std::this_thread::sleep_for(std::chrono::duration<double, std::milli>(ms));
  return ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    Sleep, Wait, ffi::Ffi::Bind().Arg<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>().Attr<double>("ms"));
