#include <iostream>

#include "tests/core/op_table.h"

int main() { std::cout << shardplan::OpTable(); }
