// Holds accesses to the bandwidth and the latency that the chip file gives `global`, or the link.
// CYCLES has 32 bits for each number of bytes, which say how long such an access takes the port.
module board_pace #(parameter LANES = 8, LATENCY = 0, parameter [32*LANES+31:0] CYCLES = 0) (
    input clk, rst,
    input [31:0] now,
    input serves,
    input [$clog2(LANES):0] size_bytes,
    output [31:0] due,  // the cycle in which a read that was served a cycle ago has its answer
    output takes_write  // a write is posted, but waits while the port has a latency's work to do
);
    reg [31:0] backlog;  // in cycles, as it was a cycle ago
    wire [31:0] left = backlog - (backlog != 0);

    assign due = now + backlog + (LATENCY - 1);
    assign takes_write = backlog <= LATENCY + 1;

    always @(posedge clk)
        if (rst) backlog <= 0;
        else backlog <= left + (serves ? CYCLES[32*size_bytes +: 32] : 0);
endmodule
