# A project of its own, built against the installed package. See docs/cpp.md.
cmake_minimum_required(VERSION 3.25)
project(Embed LANGUAGES CXX)

find_package(Cleave 0.1 REQUIRED)

add_executable(embed embed.cc)
target_link_libraries(embed PRIVATE Cleave::cleave)
