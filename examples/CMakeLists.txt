foreach(example both_sides kvstore)
  add_executable(${example} ${example}.cc)
  target_link_libraries(${example} PRIVATE Cleave::cleave)
  add_test(NAME example.${example} COMMAND ${example})
  set_tests_properties(example.${example} PROPERTIES TIMEOUT 120)
endforeach()

# For clang-tidy. Its test builds it as a project of its own.
add_executable(embed EXCLUDE_FROM_ALL embed/embed.cc)
target_link_libraries(embed PRIVATE Cleave::cleave)
