# For OpenSTA: prints the cells, the longest path and the power of each instance of a module.
# The variables top and activity are set before this.
read_liberty cells.lib
read_verilog netlist.v
link_design $top
set_cmd_units -time ns

proc constrain {period_ns} {
  create_clock -name clk -period $period_ns [get_ports clk]
  set_input_delay 0 -clock clk [delete_from_list [all_inputs] [get_ports clk]]
  set_output_delay 0 -clock clk [all_outputs]
}

# With no time at all, a path's slack is its delay.
constrain 0
report_checks -fields {fanout} > longest_path.txt
set period_ns [expr {-[get_property [lindex [find_timing_paths] 0] slack]}]
foreach path [find_timing_paths -group_count [llength [all_registers -data_pins]]] {
  set parent [[[[$path vertex] pin] instance] parent]
  if {$parent eq "NULL"} continue
  set parent [get_full_name $parent]
  if {![info exists delays($parent)]} { set delays($parent) 0 }
  set delays($parent) [expr {max($delays($parent), -[get_property $path slack])}]
}

constrain $period_ns
set_power_activity -global -activity $activity
set leaves [sta::leaf_instance_iterator]
while {[$leaves has_next]} {
  set leaf [$leaves next]
  set parent [get_full_name [$leaf parent]]
  incr counts([list $parent [get_name [$leaf cell]]])
  lassign [sta::instance_power $leaf [sta::cmd_corner]] internal switching leakage total
  if {![info exists watts($parent)]} { set watts($parent) 0 }
  set watts($parent) [expr {$watts($parent) + $total}]
}
$leaves finish

foreach {key count} [array get counts] { puts "cells /[lindex $key 0] [lindex $key 1] $count" }
foreach {parent ns} [array get delays] { puts "ns /$parent $ns" }
foreach {parent total} [array get watts] { puts "watts /$parent $total" }
puts "period $period_ns"
