cmake_minimum_required(VERSION 3.18)
project(mlp_from_cpp CXX)

# The folder with LibTorch's include/ and lib/: pip's torch package, or a conda environment.
set(TORCH_DIR "" CACHE PATH "LibTorch, in the version that torch_ltmatmul was built for")
find_library(C10 c10 PATHS "${TORCH_DIR}/lib" NO_DEFAULT_PATH REQUIRED)
find_library(TORCH_CPU torch_cpu PATHS "${TORCH_DIR}/lib" NO_DEFAULT_PATH REQUIRED)
find_library(TORCH torch PATHS "${TORCH_DIR}/lib" NO_DEFAULT_PATH REQUIRED)

add_executable(mlp mlp.cpp)
target_compile_features(mlp PRIVATE cxx_std_20)
target_include_directories(mlp SYSTEM PRIVATE "${TORCH_DIR}/include")

# The extension names no folder for its libraries, and takes those that are loaded. libtorch loads
# PyTorch's CUDA libraries, so it must stay although the program uses none of its symbols.
target_link_options(mlp PRIVATE "LINKER:--no-as-needed")
target_link_libraries(mlp PRIVATE "${TORCH}" "${TORCH_CPU}" "${C10}" ${CMAKE_DL_LIBS})
