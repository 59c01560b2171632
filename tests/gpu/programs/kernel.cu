// A library with one kernel. run() returns CUDA's error code, and fills `squares` on success.
#include <cuda_runtime.h>

__global__ void square(int *output) { output[threadIdx.x] = threadIdx.x * threadIdx.x; }

extern "C" int run(int *squares, int count) {
    int *memory;
    cudaError_t error = cudaMalloc(&memory, count * sizeof(int));
    if (error) return error;
    square<<<1, count>>>(memory);
    error = cudaGetLastError();
    if (error) return error;
    return cudaMemcpy(squares, memory, count * sizeof(int), cudaMemcpyDeviceToHost);
}
