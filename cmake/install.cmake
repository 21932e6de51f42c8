# What a C or C++ host needs: headers, libraries, ferrule-run, a CMake package and pkg-config files.
# Nothing installed names its own place, so the folder can be moved. In a wheel it is the package's.

include(CMakePackageConfigHelpers)

if(SKBUILD)
  set(bin ferrule/bin)
  set(include ferrule/include)
  set(lib ferrule/lib)
  set(shared_lib ferrule)  # beside the extension, which loads it
  install(TARGETS run_tool RUNTIME DESTINATION ${SKBUILD_SCRIPTS_DIR})
else()
  include(GNUInstallDirs)
  set(bin ${CMAKE_INSTALL_BINDIR})
  set(include ${CMAKE_INSTALL_INCLUDEDIR})
  set(lib ${CMAKE_INSTALL_LIBDIR})
  set(shared_lib ${lib})
endif()

# dlpack.h gets a folder of its own, so that it overwrites no other package's.
install(DIRECTORY include/ferrule DESTINATION ${include})
install(FILES ${FERRULE_DLPACK_INCLUDE}/dlpack/dlpack.h
        DESTINATION ${include}/ferrule/third_party/dlpack)

foreach(library runtime_library runtime_static)
  target_include_directories(${library} INTERFACE $<INSTALL_INTERFACE:${include}>
                                                  $<INSTALL_INTERFACE:${include}/ferrule/third_party>)
endforeach()
set_target_properties(runtime_library PROPERTIES EXPORT_NAME runtime)
set_target_properties(run_tool PROPERTIES EXPORT_NAME run)
install(TARGETS runtime_library runtime_static run_tool EXPORT ferrule
        LIBRARY DESTINATION ${shared_lib} ARCHIVE DESTINATION ${lib} RUNTIME DESTINATION ${bin})

install(EXPORT ferrule NAMESPACE ferrule:: FILE ferrule-targets.cmake DESTINATION ${lib}/cmake/ferrule)
file(CONFIGURE OUTPUT package/ferrule-config.cmake @ONLY
     CONTENT "include(\"\${CMAKE_CURRENT_LIST_DIR}/ferrule-targets.cmake\")\n")
write_basic_package_version_file(package/ferrule-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/package/ferrule-config.cmake
              ${PROJECT_BINARY_DIR}/package/ferrule-config-version.cmake
        DESTINATION ${lib}/cmake/ferrule)

# pkg-config cannot choose between two libraries of one name, so each has a file.
function(ferrule_write_pkg_config name folder libs)
  foreach(path lib include folder)
    cmake_path(ABSOLUTE_PATH ${path} BASE_DIRECTORY ${CMAKE_INSTALL_PREFIX})
  endforeach()
  file(RELATIVE_PATH includedir ${lib}/pkgconfig ${include})
  file(RELATIVE_PATH libdir ${lib}/pkgconfig ${folder})
  configure_file(cmake/ferrule.pc.in package/${name}.pc @ONLY)
endfunction()

ferrule_write_pkg_config(ferrule ${shared_lib} "-lferrule_runtime")
ferrule_write_pkg_config(ferrule-static ${lib}
                         "-l:libferrule_runtime.a -lm -ldl -pthread -Wl,--eh-frame-hdr")
install(FILES ${PROJECT_BINARY_DIR}/package/ferrule.pc ${PROJECT_BINARY_DIR}/package/ferrule-static.pc
        DESTINATION ${lib}/pkgconfig)
