cmake_minimum_required(VERSION 3.20)
project(squares LANGUAGES CXX CUDA)

find_package(CUDAToolkit REQUIRED)

add_library(kernels SHARED kernels.cu)
target_link_libraries(kernels PRIVATE CUDA::cublas CUDA::cuda_driver)

add_executable(squares main.cpp)
target_link_libraries(squares PRIVATE kernels CUDA::cudart CUDA::cuda_driver)
