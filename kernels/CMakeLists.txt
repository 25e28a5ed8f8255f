cmake_minimum_required(VERSION 3.20)
project(fp8convert_kernels LANGUAGES NONE)

# Not `kernels`: that import name belongs to a Hugging Face library.
set(destination fp8convert/_kernels)

# CUDA ships as source, for NVRTC to compile at first use.
install(FILES feedback.h fp4.h fp8.h recipe.h DESTINATION ${destination})
install(DIRECTORY cuda/ DESTINATION ${destination})

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(WARNING "No C++ compiler: fp8convert will use its slow reference back end on the CPU.")
  return()
endif()
enable_language(CXX)

add_library(cpu MODULE cpu/portable.cpp)
set_target_properties(cpu PROPERTIES PREFIX "" SUFFIX ".so" CXX_VISIBILITY_PRESET hidden)
target_compile_features(cpu PRIVATE cxx_std_17)
# These follow the user's CXXFLAGS, so the bytes do not depend on them. Only the arbitrary codes
# of a block with a NaN can overflow, and -fwrapv keeps that defined. Nothing reads the float
# status flags, and without -fno-trapping-math GCC vectorizes no loop with a choice in it.
target_compile_options(cpu PRIVATE
  -O3 -fno-fast-math -fno-trapping-math -ffp-contract=off -fwrapv -Wall -Wextra)

# Ask the compiler, since the build machine's processor is not always the target's.
include(CheckCXXSourceCompiles)
check_cxx_source_compiles("int main() { return __x86_64__; }" TARGETS_X86_64)
if(TARGETS_X86_64)
  target_sources(cpu PRIVATE cpu/avx2.cpp cpu/avx512.cpp)
  set_source_files_properties(cpu/avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-mf16c;-mfma")
  set_source_files_properties(cpu/avx512.cpp PROPERTIES COMPILE_OPTIONS "-mavx512f;-mavx512bw")
endif()

install(TARGETS cpu DESTINATION ${destination})
