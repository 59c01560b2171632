#include <cublas_v2.h>

__global__ void fill_squares(float *values, int count) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) values[i] = (i + 1.0f) * (i + 1.0f);
}

// Return 1 + 4 + 9 + ... + count * count, or -1 if a CUDA call fails.
float sum_of_squares(int count) {
  float *values = nullptr;
  cublasHandle_t handle;
  if (cudaMalloc(&values, count * sizeof(float)) != cudaSuccess) return -1;
  fill_squares<<<(count + 255) / 256, 256>>>(values, count);

  float sum = -1;
  if (cudaGetLastError() == cudaSuccess && cublasCreate(&handle) == CUBLAS_STATUS_SUCCESS) {
    cublasSasum(handle, count, values, 1, &sum);
    cublasDestroy(handle);
  }
  cudaFree(values);
  return sum;
}
