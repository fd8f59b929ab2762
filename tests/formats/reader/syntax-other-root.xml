<msccl_algos>
  <load path="ring.xml" proto="LL"/>
</msccl_algos>
