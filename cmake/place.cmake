# Copies FROM to TO by a rename: overwriting a library would crash the processes that have it loaded.

execute_process(COMMAND ${CMAKE_COMMAND} -E compare_files ${FROM} ${TO}
                RESULT_VARIABLE different OUTPUT_QUIET ERROR_QUIET)
if(different)
  cmake_path(GET TO PARENT_PATH folder)
  file(MAKE_DIRECTORY ${folder})
  file(COPY_FILE ${FROM} ${TO}.new.so)
  file(RENAME ${TO}.new.so ${TO})
endif()
