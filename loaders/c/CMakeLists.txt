cmake_minimum_required(VERSION 3.21)
project(trainexport VERSION 0.1.0 DESCRIPTION "Train from a trainexport artifact on ONNX Runtime" LANGUAGES C CXX)

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

option(TRAINEXPORT_TESTS "Build the programs in tests/" OFF)
option(TRAINEXPORT_FUZZER "Build the fuzzer, which needs Clang" OFF)
if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release)
endif()

# Microsoft's archives, conda-forge and Debian each lay ONNX Runtime out in their own way.
find_path(ONNXRUNTIME_INCLUDE_DIR onnxruntime_c_api.h PATH_SUFFIXES onnxruntime onnxruntime/core/session REQUIRED)
find_library(ONNXRUNTIME_LIBRARY onnxruntime REQUIRED)
find_path(MBEDTLS_INCLUDE_DIR mbedtls/md.h REQUIRED)
find_library(MBEDCRYPTO_LIBRARY mbedcrypto REQUIRED)
find_package(nlohmann_json 3.11 REQUIRED)

add_library(trainexport_objects OBJECT
  src/api.cpp src/artifact.cpp src/batch.cpp src/checkpoint.cpp src/entry.cpp src/files.cpp src/manifest.cpp
  src/packed.cpp src/runtime.cpp src/safetensors.cpp src/sha256.cpp src/state.cpp src/tensor.cpp src/trainer.cpp
  src/weights.cpp)
set_target_properties(trainexport_objects PROPERTIES
  POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON UNITY_BUILD ON
  UNITY_BUILD_BATCH_SIZE 0)
target_compile_features(trainexport_objects PUBLIC cxx_std_17)
# Without fused multiply-adds, packed weights unpack to the same values on every processor.
target_compile_options(trainexport_objects PRIVATE -Wall -Wextra -ffp-contract=off)
target_include_directories(trainexport_objects PUBLIC include src)
target_include_directories(trainexport_objects SYSTEM PUBLIC ${ONNXRUNTIME_INCLUDE_DIR} ${MBEDTLS_INCLUDE_DIR})
target_link_libraries(trainexport_objects PUBLIC ${ONNXRUNTIME_LIBRARY} ${MBEDCRYPTO_LIBRARY} nlohmann_json::nlohmann_json)

add_library(trainexport SHARED)
add_library(trainexport::trainexport ALIAS trainexport)
target_link_libraries(trainexport PRIVATE trainexport_objects)
target_include_directories(trainexport PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
set_target_properties(trainexport PROPERTIES
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR} INSTALL_RPATH_USE_LINK_PATH ON)

if(NOT APPLE)  # the C++ library's own templates would be exported too
  target_link_options(trainexport PRIVATE LINKER:--version-script=${PROJECT_SOURCE_DIR}/src/exports.map)
endif()

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/trainexport)
install(TARGETS trainexport EXPORT trainexport)
install(FILES include/trainexport.h TYPE INCLUDE)
install(EXPORT trainexport NAMESPACE trainexport:: FILE trainexport-config.cmake DESTINATION ${package_folder})
write_basic_package_version_file(trainexport-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/trainexport-config-version.cmake DESTINATION ${package_folder})

# The file finds the headers from its own place, so that `cmake --install --prefix` and moving the folder both work.
file(RELATIVE_PATH to_headers ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(trainexport.pc.in trainexport.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/trainexport.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

if(TRAINEXPORT_TESTS)
  add_executable(replay tests/replay.cpp)
  target_compile_features(replay PRIVATE cxx_std_17)
  target_link_libraries(replay PRIVATE trainexport nlohmann_json::nlohmann_json)
  add_executable(misuse tests/misuse.c)
  target_link_libraries(misuse PRIVATE trainexport)
  set_target_properties(misuse PROPERTIES LINKER_LANGUAGE CXX)  # for the sanitizers' C++ parts
endif()

if(TRAINEXPORT_FUZZER)
  target_compile_options(trainexport_objects PUBLIC -fsanitize=fuzzer-no-link)
  add_executable(fuzz tests/fuzz.cpp)
  target_link_libraries(fuzz PRIVATE trainexport_objects)
  target_link_options(fuzz PRIVATE -fsanitize=fuzzer)
endif()
