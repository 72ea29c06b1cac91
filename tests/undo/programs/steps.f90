! Counts to nine in a record that it rewrites, and appends a line at each step.
program steps
  integer :: step, count
  character :: digit
  logical :: go, this
  open (9, file="starts", access="stream", position="append"); write (9) "x"; close (9)
  open (9, file="count", access="direct", recl=4); write (9, rec=1) 0; close (9)
  do step = 0, 8
    open (9, file="count", access="direct", recl=4)
    read (9, rec=1) count; write (9, rec=1) count + 1; close (9)
    open (9, file="log", position="append"); write (9, *) step; close (9)
    open (9, file="scratch", status="new"); close (9, status="delete")
    if (step == 2 .or. step == 5) then
      write (digit, "(i1)") step / 3
      open (9, file="paused-"//digit); close (9)
      do
        inquire (file="go", exist=go); inquire (file="go-"//digit, exist=this)
        if (go .or. this) exit
        call sleep(1)
      end do
    end if
  end do
  print *, count + 1
end program
