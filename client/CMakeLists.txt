add_subdirectory(tls)
add_subdirectory(cpp)
add_subdirectory(cli)
