module HeedfulCUDAExt

using CUDA: CUDA, CuArray, CuPtr
using Heedful: Heedful

Heedful.address_of(pointer::CuPtr) = UInt(pointer)
Heedful.device_of(x::CuArray) = Int(CUDA.deviceid(CUDA.device(x)))
Heedful.stream_of(::CuArray) = UInt(CUDA.stream().handle)
# The pool frees in stream order, so the kernels need not have run yet.
Heedful.release(x::CuArray) = CUDA.unsafe_free!(x)

end
