#include <cuda.h>

#include <cstdio>

float sum_of_squares(int count);

int main() {
  char gpu[100];
  CUdevice device;
  if (cuInit(0) || cuDeviceGet(&device, 0) || cuDeviceGetName(gpu, sizeof gpu, device)) {
    std::puts("No GPU was found.");
    return 1;
  }
  float sum = sum_of_squares(10);
  std::printf("%s: the first ten squares add up to %g\n", gpu, sum);
  return sum == 385 ? 0 : 1;
}
