add_executable(both_sides both_sides.cc)
target_link_libraries(both_sides PRIVATE Cleave::cleave)
add_test(NAME example.both_sides COMMAND both_sides)
set_tests_properties(example.both_sides PROPERTIES TIMEOUT 120)
