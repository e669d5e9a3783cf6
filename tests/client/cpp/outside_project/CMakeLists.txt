cmake_minimum_required(VERSION 3.16)
project(launcher LANGUAGES CXX)

find_package(shardplan 0.1 REQUIRED)
add_executable(launcher launcher.cc)
target_link_libraries(launcher PRIVATE shardplan::client)
