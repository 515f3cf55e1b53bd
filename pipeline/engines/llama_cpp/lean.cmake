# Passed as CMAKE_PROJECT_INCLUDE when pip compiles llama-cpp-python. That package forces llama.cpp's `common`
# library on in the CMake cache, though it never loads it; a plain variable overrides the cache.
set(LLAMA_BUILD_COMMON OFF)
set(LLAVA_BUILD OFF)
