# One extension module for each back end. Separate modules keep code for one instruction set from
# being linked into another's, and let the CPU path load where the CUDA one cannot.
cmake_minimum_required(VERSION 3.24)
project(aa_gaussians LANGUAGES CXX)

set(AAG_CPU_BACKENDS "" CACHE STRING "Of avx512, avx2 and portable; by default all that apply")
set(AAG_CUDA OFF CACHE BOOL "Build the CUDA back end")
set(AAG_EMULATOR OFF CACHE BOOL "Build the tests' host version of the CUDA back end")
set(AAG_SANITIZE OFF CACHE BOOL "Build with AddressSanitizer")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
find_package(Python 3.12 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(Threads REQUIRED)
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

set(source "${CMAKE_CURRENT_SOURCE_DIR}/aa_gaussians/cuda")

function(add_backend name)
  nanobind_add_module(${name} NOMINSIZE NB_DOMAIN aag${name}${AAG_SANITIZE} "${source}/bindings.cpp" ${ARGN})
  target_include_directories(${name} PRIVATE "${source}")
  target_compile_definitions(${name} PRIVATE AAG_MODULE=${name})
  target_compile_options(${name} PRIVATE
    "$<$<COMPILE_LANGUAGE:CXX>:-fno-strict-aliasing;-fno-math-errno;-ffp-contract=fast;-Wno-psabi>")
  target_link_libraries(${name} PRIVATE Threads::Threads)
  if(AAG_SANITIZE)
    target_compile_options(${name} PRIVATE -fsanitize=address -O0 -g1)
    target_link_options(${name} PRIVATE -fsanitize=address)
  endif()
  install(TARGETS ${name} LIBRARY DESTINATION aa_gaussians/cuda)
endfunction()

if(NOT AAG_CPU_BACKENDS)
  set(AAG_CPU_BACKENDS portable)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    list(APPEND AAG_CPU_BACKENDS avx2 avx512)
  endif()
endif()
set(flags_avx2 -mavx2 -mfma -mbmi -mbmi2 -mpopcnt)
set(flags_avx512 ${flags_avx2} -mavx512f -mavx512dq -mavx512vl -mavx512bw -mprefer-vector-width=512)
file(GLOB cpu_sources CONFIGURE_DEPENDS "${source}/cpu/*.cpp")
foreach(instructions IN LISTS AAG_CPU_BACKENDS)
  add_backend(_${instructions} ${cpu_sources})
  target_compile_options(_${instructions} PRIVATE ${flags_${instructions}})
endforeach()

file(GLOB gpu_sources CONFIGURE_DEPENDS "${source}/gpu/*.cu")
if(AAG_CUDA)
  enable_language(CUDA)
  add_backend(_cuda ${gpu_sources})
  target_compile_definitions(_cuda PRIVATE AAG_GPU)
  target_compile_options(_cuda PRIVATE
    "$<$<COMPILE_LANGUAGE:CUDA>:--use_fast_math;--expt-relaxed-constexpr;--threads=0>")
  # With a static runtime the module loads where there is no toolkit and no driver.
  set_target_properties(_cuda PROPERTIES CUDA_RUNTIME_LIBRARY Static CUDA_VISIBILITY_PRESET hidden)
elseif(AAG_EMULATOR)
  set(emulator "${CMAKE_CURRENT_SOURCE_DIR}/tests/emulator")
  set_source_files_properties(${gpu_sources} PROPERTIES LANGUAGE CXX)
  add_backend(_emulated ${gpu_sources} "${emulator}/emulator.cpp")
  target_include_directories(_emulated PRIVATE "${emulator}")
  target_compile_definitions(_emulated PRIVATE AAG_GPU AAG_EMULATED)
  target_compile_options(_emulated PRIVATE $<$<NOT:$<BOOL:${AAG_SANITIZE}>>:-O1>
    -Wno-unknown-pragmas -U_FORTIFY_SOURCE -fcf-protection=none)
endif()

# Python reads this only at the top of site-packages.
install(FILES aa_gaussians/studio/compat/aa-gaussians.pth DESTINATION .)
