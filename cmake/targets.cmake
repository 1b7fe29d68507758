# The kinds of target that the folders declare. Includes are written from the root: "proto/record.h".

# Gives a target of the product's own source its include path and warnings.
function(throng_source target)
    target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR})
    target_compile_options(${target} PRIVATE -Wall -Wextra -Wconversion -Wshadow -Wformat-security
                           $<$<C_COMPILER_ID:Clang>:-Wno-enum-float-conversion> $<$<BOOL:${THRONG_WERROR}>:-Werror>)
endfunction()

# throng_library(NAME SOURCES file... LINKS library...): an internal static library.
function(throng_library name)
    cmake_parse_arguments(ARG "" "" "SOURCES;LINKS" ${ARGN})
    add_library(${name} STATIC ${ARG_SOURCES})
    target_link_libraries(${name} PUBLIC ${ARG_LINKS})
    throng_source(${name})
endfunction()

# throng_program(NAME SOURCES file... LINKS library...): an installed program.
function(throng_program name)
    cmake_parse_arguments(ARG "" "" "SOURCES;LINKS" ${ARGN})
    add_executable(${name} ${ARG_SOURCES})
    target_link_libraries(${name} PRIVATE ${ARG_LINKS})
    throng_source(${name})
    install(TARGETS ${name})
endfunction()

# throng_test(NAME SOURCES file... LINKS library... [UNDER tool...]): a cmocka program that ctest runs from the root.
function(throng_test name)
    if(NOT THRONG_TESTS)
        return()
    endif()
    cmake_parse_arguments(ARG "" "" "SOURCES;LINKS;UNDER" ${ARGN})
    add_executable(${name} ${ARG_SOURCES})
    target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR})
    target_link_libraries(${name} PRIVATE ${ARG_LINKS} PkgConfig::CMOCKA)
    set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
    add_test(NAME ${name} COMMAND ${ARG_UNDER} ${CMAKE_CROSSCOMPILING_EMULATOR} $<TARGET_FILE:${name}>
             WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
endfunction()
